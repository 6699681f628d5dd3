//! What is kept of a session between its tasks: one item per completed turn, and one for each
//! [`SessionChange`].

use std::time::Duration;

use domain::history::{self, Session, SessionChange};
use domain::limits::HISTORY_BYTES;
use domain::prompt::cut;
use domain::{Draft, Log, Stamp, Task};

use crate::table::{BODY_BYTES, Expect, Item, Key, Range, Write};
use crate::{Error, Store, keys};

/// These sort after the turns, so that one query backward reads them and the newest turns.
const CONTEXT: &str = "~context";
const FORGOTTEN: &str = "~forgotten";
const UNSTOPPED_RUN: &str = "~run";
const THIRTY_DAYS: Duration = Duration::from_secs(30 * 86_400);

fn key(task: &Task, sk: impl ToString) -> Key {
    Key { pk: keys::history(&task.owner.tenant, &task.session()), sk: sk.to_string() }
}

pub(crate) fn turn(log: &Log, completed: &Draft, stamp: Stamp) -> Write {
    let task = &completed.task;
    let key = key(task, format_args!("{:015}/{}", task.status_at.0, task.id));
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

pub(crate) fn change(task: &Task, change: &SessionChange, stamp: Stamp) -> Write {
    let put = |sk, value, expires| {
        Write::put(Item::new(key(task, sk), stamp, value, Some(expires)), Expect::Anything)
    };
    match change {
        SessionChange::Context(id) => put(CONTEXT, id, task.kept_until()),
        SessionChange::ForgetUpTo(turn) => put(FORGOTTEN, turn, task.kept_until()),
        // That run may hold the session long after its task is gone.
        SessionChange::UnstoppedRun(Some(run)) => {
            put(UNSTOPPED_RUN, run, task.kept_until() + THIRTY_DAYS)
        }
        SessionChange::UnstoppedRun(None) => {
            Write::Delete(key(task, UNSTOPPED_RUN), Expect::Anything)
        }
    }
}

impl Store {
    /// The task's session as earlier tasks left it, with at most `turns` of history.
    pub async fn session(&self, task: &Task, turns: usize) -> Result<Session, Error> {
        let range =
            Range::between(key(task, "").pk, if turns == 0 { CONTEXT } else { "!" }, UNSTOPPED_RUN);
        let items =
            self.table.range(&Range { backward: true, limit: Some(turns + 3), ..range }).await?;
        let (mut session, mut newest, mut forgotten) =
            (Session::default(), Vec::new(), String::new());
        for item in
            items.iter().filter(|item| item.expires.is_some_and(|expiry| self.now() < expiry))
        {
            match item.key.sk.as_str() {
                CONTEXT => session.context = item.parse()?,
                FORGOTTEN => forgotten = item.parse()?,
                UNSTOPPED_RUN => session.unstopped_run = item.parse()?,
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
