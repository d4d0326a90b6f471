//! Administration: the cluster's status, layouts, block namespaces, its care for the data, and its nodes.

mod address;
mod healing;
mod layout;
mod namespace;
mod nodes;
mod status;

pub use self::address::Address;
pub use self::healing::{CheckStep, LostFile, Scrub, Settings, SettingsChange, Work, WorkKind};
pub use self::layout::{LayoutChange, Placement, SegmentPlacement};
pub use self::namespace::{Hosts, Namespace, NamespaceChange, NamespaceState};
pub use self::status::{
    DriveCounters, DriveState, DriveStatus, NodeState, NodeStatus, Role, Status,
};
