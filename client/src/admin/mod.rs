//! Administration: the cluster's status, layouts, and block namespaces.

mod address;
mod layout;
mod namespace;
mod status;

pub use self::address::Address;
pub use self::layout::{LayoutChange, Placement, SegmentPlacement};
pub use self::namespace::{Hosts, Namespace, NamespaceChange, NamespaceState};
pub use self::status::{
    DriveCounters, DriveState, DriveStatus, NodeState, NodeStatus, Role, Status,
};
