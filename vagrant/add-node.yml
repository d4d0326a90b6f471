---
# Brings the inventory's new hosts into a cluster that runs, and restarts nothing. The nodes that
# were there read their new files at the next site.yml or upgrade.yml, and work well until then.
- name: Add the new hosts
  ansible.builtin.import_playbook: site.yml
  vars:
    adding: true
