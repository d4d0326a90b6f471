//! Administration: the cluster's status, layouts, and block namespaces.

mod layout;
mod namespace;
mod status;

pub use self::layout::{LayoutChange, Placement, SegmentPlacement};
pub use self::namespace::{Hosts, Namespace};
pub use self::status::{DriveState, DriveStatus, NodeState, NodeStatus, Role, Status};
