//! What is kept of a session between its tasks: one item per completed turn, and one for each
//! [`SessionChange`]. The newest turn may still be only in its log: see [`Head::unrecorded_turn`].

use std::time::Duration;

use domain::history::{self, ChatMessage, Session, SessionChange, UnstoppedRun};
use domain::limits::HISTORY_BYTES;
use domain::text::cut;
use domain::{Head, Log, Time, WriteId};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{BODY_BYTES, Condition, Item, ItemKey, Range, Write};

/// These sort after the turns, so that one query backward reads them and the newest turns.
const CONTEXT: &str = "~context";
const FORGOTTEN: &str = "~forgotten";
const UNSTOPPED_RUN: &str = "~run";
const NO_RUN_ID: &str = "";
const THIRTY_DAYS: Duration = Duration::from_secs(30 * 86_400);

fn key(task: &Head, sk: impl ToString) -> ItemKey {
    ItemKey { pk: keys::history(&task.owner.tenant, &task.session()), sk: sk.to_string() }
}

/// The item with what was said in a completed task.
pub(super) fn turn(task: &Head, mut messages: Vec<ChatMessage>, write: WriteId) -> Item {
    let key = key(task, format_args!("{:015}/{}", task.status_at.0, task.id));
    loop {
        let item = Item::new(key.clone(), write, &messages, Some(task.visible_until()));
        if item.body.len() <= BODY_BYTES {
            return item;
        }
        // Control characters take six bytes each in JSON.
        for message in &mut messages {
            message.content = cut(&message.content, message.content.len() / 2).to_owned();
        }
    }
}

pub(super) fn change(task: &Head, change: &SessionChange, write: WriteId) -> Write {
    let put = |sk, value: &str, expires| {
        Write::put(Item::new(key(task, sk), write, &value, Some(expires)), Condition::None)
    };
    match change {
        SessionChange::Context(id) => put(CONTEXT, id, task.kept_until()),
        SessionChange::ForgetUpTo(turn) => put(FORGOTTEN, turn, task.kept_until()),
        // That run may hold the session long after its task is gone.
        SessionChange::RememberUnstoppedRun(run) => put(
            UNSTOPPED_RUN,
            run.id.as_deref().unwrap_or(NO_RUN_ID),
            task.kept_until() + THIRTY_DAYS,
        ),
        SessionChange::ForgetUnstoppedRun => {
            Write::Delete(key(task, UNSTOPPED_RUN), Condition::None)
        }
    }
}

/// The sessions of all peers, agents and contexts. Most of it is written with a task's commit.
#[derive(Clone)]
pub struct Sessions(pub(super) Items);

/// A completed task's turn, ready to be stored.
#[derive(Clone)]
pub(crate) struct TurnItem(Item);

/// A session's items, newest first.
pub(crate) struct SessionItems {
    pk: String,
    items: Vec<Item>,
    turns: usize,
}

impl Sessions {
    /// The task's session as earlier tasks left it, with at most `turns` of history.
    pub(crate) async fn of(&self, task: &Head, turns: usize) -> Result<SessionItems, ServiceError> {
        let mut range =
            Range { to: UNSTOPPED_RUN.to_owned(), ..Range::whole(key(task, CONTEXT).pk) };
        if turns == 0 {
            range.from = CONTEXT.to_owned();
        }
        let range = Range { backward: true, limit: Some(turns + 3), ..range };
        Ok(SessionItems { items: self.0.table.range(&range).await?, pk: range.pk, turns })
    }

    pub(crate) fn turn_of(&self, completed: &Log) -> TurnItem {
        TurnItem(turn(&completed.head, history::of_completed(completed, &[]), self.0.write_id()))
    }

    /// Doing so twice does no harm.
    pub(crate) async fn record(&self, TurnItem(turn): TurnItem) -> Result<(), ServiceError> {
        self.0.table.write(vec![Write::put(turn, Condition::None)]).await
    }
}

impl SessionItems {
    /// Adds a turn that may not be stored yet, if it is of this session.
    pub(crate) fn add(&mut self, TurnItem(turn): &TurnItem) {
        let place = self.items.binary_search_by(|it| turn.key.sk.cmp(&it.key.sk));
        if let (Err(place), true) = (place, turn.key.pk == self.pk) {
            self.items.insert(place, turn.clone());
        }
    }

    pub(crate) fn parse(self, now: Time) -> Result<Session, ServiceError> {
        let Self { items, turns, .. } = self;
        let (mut session, mut newest, mut forgotten) =
            (Session::default(), Vec::new(), String::new());
        for item in items.iter().filter(|item| item.expires.is_some_and(|expiry| now < expiry)) {
            match item.key.sk.as_str() {
                CONTEXT => session.context = item.parse()?,
                FORGOTTEN => forgotten = item.parse()?,
                UNSTOPPED_RUN => {
                    let id = item.parse::<Option<String>>()?.filter(|id| id != NO_RUN_ID);
                    session.unstopped_run = Some(UnstoppedRun { id });
                }
                turn if turn > forgotten.as_str() && newest.len() < turns => newest.push(item),
                _ => {}
            }
        }
        let size = |turn: &&Item| turn.body.len();
        let (half, mut kept) = (newest.iter().map(size).sum::<usize>().min(HISTORY_BYTES) / 2, 0);
        let halfway = newest.iter().find(|turn| {
            kept += size(turn);
            kept > half
        });
        session.halfway = halfway.map(|turn| turn.key.sk.clone());
        for turn in newest.iter().rev() {
            session.history.append(&mut turn.parse()?);
        }
        Ok(session)
    }
}
