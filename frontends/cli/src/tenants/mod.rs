//! The commands for tenants, their keys and their policies.

mod key;
mod qos;
mod tenant;

use flashweave_client::admin::InForce;

pub(crate) use self::key::KeyCommand;
pub(crate) use self::qos::QosCommand;
pub(crate) use self::tenant::TenantCommand;

fn warn_of_silent_targets(InForce { silent_targets, .. }: &InForce) {
    if !silent_targets.is_empty() {
        tracing::warn!(
            "this is not yet in force on {}, which will take it up on answering again",
            silent_targets.join(", ")
        );
    }
}
