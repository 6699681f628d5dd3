//! What DynamoDB would charge for a call, by its published rules.

use std::collections::HashMap;

use serde_json::Value;

use crate::aws::Call;

/// Each index's keys, then the other attributes that it projects.
const INDEXES: [(&[&str], &[&str]); 2] = [
    (&["dueShard", "dueAt"], &[]),
    (&["listOwner", "listOrder"], &["listState", "listContext", "listAgent", "listUntil"]),
];
/// An entry of the list index, for a query whose filter or count hides what it read.
const LISTING_BYTES: usize = 350;

/// Remembers enough of each item to price the write that replaces it.
#[derive(Default)]
pub(crate) struct Meter(HashMap<String, Footprint>);

#[derive(Default)]
struct Footprint {
    bytes: usize,
    entries: [Option<(Value, Value)>; 2],
}

impl Footprint {
    fn of(item: &Value) -> Self {
        let pick = |names: &[&str]| names.iter().map(|name| item[name].clone()).collect();
        Self {
            bytes: bytes(item),
            entries: INDEXES
                .map(|(keys, rest)| item.get(keys[0]).map(|_| (pick(keys), pick(rest)))),
        }
    }
}

fn bytes(item: &Value) -> usize {
    let attribute = |(name, value): (&String, &Value)| {
        let texts = value["SS"].as_array().into_iter().flatten().chain([&value["S"], &value["B"]]);
        let number = value["N"].as_str().map_or(0, |digits| digits.len().div_ceil(2) + 1);
        name.len() + number + texts.filter_map(Value::as_str).map(str::len).sum::<usize>()
    };
    item.as_object().into_iter().flatten().map(attribute).sum()
}

fn partition(key: &Value) -> String {
    key["pk"]["S"].as_str().unwrap_or_default().to_owned()
}

impl Meter {
    pub(crate) fn charge(
        &mut self,
        call: &mut Call,
        request: &Value,
        (status, body): &(u16, String),
    ) {
        let response: Value = serde_json::from_str(body).unwrap_or_default();
        let applied = *status == 200;
        match call.operation.as_str() {
            "GetItem" | "Query" => {
                let values = &request["ExpressionAttributeValues"];
                let queried = [":pk", ":owner", ":shard"]
                    .into_iter()
                    .find_map(|name| values[name]["S"].as_str());
                call.keys.push(queried.map_or_else(|| partition(&request["Key"]), str::to_owned));
                call.index = request["IndexName"].as_str().map(str::to_owned);
                let items = response["Items"].as_array().map_or(&[][..], Vec::as_slice);
                let hidden = (response["ScannedCount"].as_u64().unwrap_or(0) as usize)
                    .saturating_sub(items.len());
                let read = items.iter().chain([&response["Item"]]).map(bytes).sum::<usize>()
                    + hidden * LISTING_BYTES;
                call.read_units = read.div_ceil(4096).max(1) as f64
                    * if request["ConsistentRead"] == true { 1.0 } else { 0.5 };
            }
            "UpdateItem" => {
                call.keys.push(partition(&request["Key"]));
                call.write_units = bytes(&response["Attributes"]).div_ceil(1024).max(1) as u64;
            }
            "PutItem" | "DeleteItem" => self.write(call, request, 1, applied),
            "TransactWriteItems" => {
                for action in request["TransactItems"].as_array().into_iter().flatten() {
                    let (name, write) = action
                        .get("Put")
                        .map_or(("DeleteItem", &action["Delete"]), |put| ("PutItem", put));
                    call.actions.push(name);
                    self.write(call, write, 2, applied);
                }
            }
            _ => {}
        }
    }

    /// A failed write is charged for the table, but touches no index.
    fn write(&mut self, call: &mut Call, write: &Value, price: u64, applied: bool) {
        let key = write.get("Item").unwrap_or(&write["Key"]);
        call.keys.push(partition(key));
        let (old, new) = (
            self.0.entry(format!("{}{}", key["pk"], key["sk"])).or_default(),
            Footprint::of(&write["Item"]),
        );
        call.write_units += price * old.bytes.max(new.bytes).div_ceil(1024).max(1) as u64;
        if applied {
            for change in old.entries.iter().zip(&new.entries) {
                call.write_units += match change {
                    (Some((old_key, _)), Some((new_key, _))) if old_key != new_key => 2,
                    (old, new) => u64::from(old != new),
                };
            }
            *old = new;
        }
    }
}
