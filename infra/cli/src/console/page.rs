//! The page's files, which are built into the command.

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("page/", $name))),)*] };
}

/// Each file's name and text.
pub(super) const FILES: &[(&str, &str)] = files![
    "action.js",
    "address.js",
    "api.js",
    "app.js",
    "approval-card.js",
    "approvals.js",
    "audit.js",
    "chart.js",
    "dom.js",
    "fold.js",
    "format.js",
    "forms.js",
    "index.html",
    "layout.css",
    "new-task.js",
    "output.js",
    "overview.js",
    "parts.js",
    "poll.js",
    "secret.js",
    "send.js",
    "style.css",
    "task-list.js",
    "task.js",
    "tenant.js",
    "unseen.js",
    "usage.js",
    "views.css",
];
