//! Which policies make sense, and which of them a cluster can keep.
//!
//! A refusal comes with the key of the policy file that it is about.

use crate::{Caps, ClusterMap, EngineKind, KeyRole, Policy, Target, Tenant, TenantId};

/// A key of the policy file, and what is wrong with its value.
type Objection = (&'static str, String);

impl Policy {
    /// Checks it against the limits that hold for every cluster.
    pub fn check(&self, tenant: TenantId) -> Result<(), Objection> {
        const RATES: (std::ops::RangeInclusive<u64>, &str) =
            (64 << 10..=1 << 50, "from 64KiB/s to 1PiB/s");
        let ranges = [
            ("weight", self.weight, (1..=1000, "from 1 to 1000")),
            ("min_bandwidth", self.min_bytes_per_second, RATES),
            ("max_bandwidth", self.max_bytes_per_second, RATES),
            ("max_iops", self.max_iops, (1..=1_000_000_000, "from 1 to 1_000_000_000")),
            ("burst", self.burst_ms, (10..=3_600_000, "from 10ms to 1h")),
            ("latency_target", self.latency_target_us, (10..=10_000_000, "from 10us to 10s")),
            (
                "max_metadata_ops",
                self.max_metadata_ops,
                (10..=1_000_000_000, "from 10 to 1_000_000_000"),
            ),
        ];
        for (key, value, (range, words)) in ranges {
            if value.is_some_and(|value| !range.contains(&value)) {
                return Err((key, format!("{key} must be {words}; leave it out to have none")));
            }
        }
        if self
            .min_bytes_per_second
            .zip(self.max_bytes_per_second)
            .is_some_and(|(min, max)| min > max)
        {
            return Err(("min_bandwidth", "min_bandwidth is above max_bandwidth".to_owned()));
        }
        let of_files = [
            ("latency_target", self.latency_target_us),
            ("max_metadata_ops", self.max_metadata_ops),
            ("capacity", self.capacity_bytes),
            ("max_files", self.max_files),
        ];
        match first_set(of_files).filter(|_| tenant == TenantId::UPKEEP) {
            Some(key) => Err((
                key,
                format!("{} is the cluster's own work, and takes no {key}", Tenant::UPKEEP),
            )),
            None => Ok(()),
        }
    }

    /// Whether it caps bandwidth or IOPS.
    pub fn is_capped(&self) -> bool {
        self.max_bytes_per_second.or(self.max_iops).is_some()
    }
}

impl ClusterMap {
    /// Checks a policy, and that every target's engine can enforce it.
    pub fn check_policy(&self, tenant: TenantId, policy: &Policy) -> Result<(), Objection> {
        policy.check(tenant)?;
        let Some(target) = self.spdk_targets().next() else { return Ok(()) };
        let runs = format!("target {} runs the spdk engine", target.info.name);
        let unknown_to_spdk = [
            ("weight", policy.weight.filter(|&weight| weight != 1)),
            ("min_bandwidth", policy.min_bytes_per_second),
            ("latency_target", policy.latency_target_us),
            ("burst", policy.burst_ms),
        ];
        if let Some(key) = first_set(unknown_to_spdk) {
            return Err((key, format!("{runs}, which cannot enforce {key}")));
        }
        // No volume's cap can be below one step.
        let drives = self
            .spdk_targets()
            .flat_map(|it| self.drives_of(it.id))
            .filter(|it| !it.is_removed())
            .count() as u64;
        let steps = [
            (
                "max_bandwidth",
                policy.max_bytes_per_second,
                Caps::SPDK_STEP.bytes_per_second,
                "1MiB/s",
            ),
            ("max_iops", policy.max_iops, Caps::SPDK_STEP.iops, "1000"),
        ];
        for (key, value, step, words) in steps {
            if value.is_some() && tenant == TenantId::UPKEEP {
                return Err((
                    key,
                    format!("{runs}, which cannot enforce {key} on {}", Tenant::UPKEEP),
                ));
            }
            if value.is_some_and(|value| value < step * drives) {
                return Err((
                    key,
                    format!(
                        "{runs}, where {key} must be at least {words} for each of {drives} drives"
                    ),
                ));
            }
        }
        Ok(())
    }

    /// Checks that every target's engine can enforce a tenant's keys and its policy.
    pub fn check_tenant(&self, tenant: &Tenant) -> Result<(), String> {
        let name = &tenant.name;
        self.check_policy(tenant.id, &tenant.policy)
            .map_err(|(_, why)| format!("tenant {name}: {why}"))?;
        match self
            .spdk_targets()
            .next()
            .filter(|_| tenant.keys.iter().any(|key| key.role() == KeyRole::Reader))
        {
            Some(Target { info, .. }) => Err(format!(
                "tenant {name}: target {} runs the spdk engine, which cannot enforce a read-only key",
                info.name
            )),
            None => Ok(()),
        }
    }

    /// The targets that have a drive which was not removed.
    pub fn working_targets(&self) -> impl Iterator<Item = &Target> {
        self.targets.iter().filter(|target| !self.is_removed(target.id))
    }

    fn spdk_targets(&self) -> impl Iterator<Item = &Target> {
        self.working_targets().filter(|target| target.info.engine() == EngineKind::Spdk)
    }
}

fn first_set<const N: usize>(values: [(&'static str, Option<u64>); N]) -> Option<&'static str> {
    values.into_iter().find_map(|(key, value)| value.map(|_| key))
}
