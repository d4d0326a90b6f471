---
- name: Write fsd.toml
  ansible.builtin.copy:
    content: "{{ host.files['fsd.toml'] }}"
    dest: /etc/flashweave/fsd.toml
    mode: "0644"

- name: Start the metadata node
  ansible.builtin.systemd:
    name: flashweave-fsd
    enabled: true
    state: started
