//! The `prometheus.yml` of a lab that serves metrics.

use anyhow::Result;

use super::folder::{Lab, replace_file};

impl Lab {
    /// It follows the nodes' files, which may have been edited.
    pub(super) fn write_scrape_file(&self) -> Result<()> {
        // One that cannot be read is named when its node is started.
        let addresses = self.nodes().into_iter().filter_map(|node| match node.daemon {
            "fsd" => flashweave_fsd::Config::load(&node.config_file()).ok()?.metrics,
            _ => flashweave_targetd::Config::load(&node.config_file()).ok()?.metrics,
        });
        let targets: Vec<_> = addresses.map(|address| format!("\"{}\"", address.0)).collect();
        if targets.is_empty() {
            return Ok(());
        }
        let text = format!(
            "# `flashweave up` writes this file anew.
global:
  scrape_interval: 5s
scrape_configs:
  - job_name: flashweave
    static_configs:
      - targets: [{}]
",
            targets.join(", ")
        );
        replace_file(&self.cluster_file().with_file_name("prometheus.yml"), &text)
    }
}
