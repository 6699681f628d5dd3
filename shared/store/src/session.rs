//! What is kept of a session between its tasks: one item per completed turn, and two for the
//! backend's own state.

use std::time::Duration;

use domain::history::{self, Session, SessionChange};
use domain::prompt::cut;
use domain::{Draft, Log, Stamp, Task};

use crate::table::{BODY_BYTES, Expect, Item, Key, Range, Write};
use crate::{Error, Store, keys};

/// These sort after the turns, so that one query backward reads them and the newest turns.
const CONTEXT: &str = "~context";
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
            self.table.range(&Range { backward: true, limit: Some(turns + 2), ..range }).await?;
        let (mut session, mut newest) = (Session::default(), Vec::new());
        for item in
            items.iter().filter(|item| item.expires.is_some_and(|expiry| self.now() < expiry))
        {
            match item.key.sk.as_str() {
                CONTEXT => session.context = item.parse()?,
                UNSTOPPED_RUN => session.unstopped_run = item.parse()?,
                _ => newest.push(item),
            }
        }
        for turn in newest.iter().take(turns).rev() {
            session.history.append(&mut turn.parse()?);
        }
        Ok(session)
    }

    /// Keeps only the newer half of the `turns` that the task's backend is sent.
    pub async fn halve_history(&self, task: &Task, turns: usize) -> Result<(), Error> {
        let all =
            self.table.range(&Range { backward: true, ..Range::whole(key(task, "").pk) }).await?;
        for turn in all.iter().skip(all.len().min(turns) / 2) {
            self.table.write(vec![Write::Delete(turn.key.clone(), Expect::Anything)]).await?;
        }
        Ok(())
    }
}
