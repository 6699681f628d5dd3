pub(crate) mod apply;
pub(crate) mod approvals;
pub(crate) mod doctor;
pub(crate) mod files;
pub(crate) mod peers;
pub(crate) mod send;
pub(crate) mod tasks;
pub(crate) mod tenants;
