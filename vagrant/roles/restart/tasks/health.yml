---
- name: Wait until every node is up and all data has all its copies
  ansible.builtin.command:
    argv: [flashweave, --cluster, /etc/flashweave/cluster.toml, status, --wait, "{{ plan.health_timeout }}"]
  changed_when: false
