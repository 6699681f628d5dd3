//! One item per completed turn of a session, expiring with its task.

use domain::history::{self, Line};
use domain::limits::HISTORY_TURNS;
use domain::prompt::cut;
use domain::{Draft, Log, Stamp, Task};

use crate::table::{BODY_BYTES, Expect, Item, Key, Range, Write};
use crate::{Error, Store, keys};

pub(crate) fn write(log: &Log, completed: &Draft, stamp: Stamp) -> Write {
    let task = &completed.task;
    let pk = keys::history(&task.owner.tenant, &task.session());
    let key = Key { pk, sk: format!("{:015}/{}", task.status_at.0, task.id) };
    let mut lines = history::of_completed(log, &completed.entries);
    loop {
        let item = Item::new(key.clone(), stamp, &lines, Some(task.visible_until()));
        if item.body.len() <= BODY_BYTES {
            return Write::put(item, Expect::Anything);
        }
        // Control characters take six bytes each in JSON.
        for line in &mut lines {
            line.content = cut(&line.content, line.content.len() / 2).to_owned();
        }
    }
}

impl Store {
    /// What was said in the task's session before it, oldest first.
    pub async fn history(&self, task: &Task) -> Result<Vec<Line>, Error> {
        let all = Range::whole(keys::history(&task.owner.tenant, &task.session()));
        let newest = Range { backward: true, limit: Some(HISTORY_TURNS), ..all };
        let (turns, now) = (self.table.range(&newest).await?, self.now());
        let mut lines = Vec::new();
        for turn in
            turns.iter().rev().filter(|turn| turn.expires.is_some_and(|expiry| now < expiry))
        {
            lines.append(&mut turn.parse()?);
        }
        Ok(lines)
    }
}
