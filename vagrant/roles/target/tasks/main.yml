---
# The preflight has seen that those which exist are blank, or this cluster's.
- name: Make the drives that are files, for the target to give them their size
  ansible.builtin.file:
    path: "{{ item }}"
    state: touch
    access_time: preserve
    modification_time: preserve
    owner: flashweave
    mode: "0600"
  loop: "{{ target_files }}"

- name: Have huge pages and VFIO set up before each start
  ansible.builtin.template:
    src: flashweave-spdk.service.j2
    dest: /etc/systemd/system/flashweave-spdk.service
    mode: "0644"
  when: host.engine == 'spdk' and host.spdk_huge_pages

- name: Make the folder for the unit's drop-in
  ansible.builtin.file:
    path: /etc/systemd/system/flashweave-targetd.service.d
    state: directory
    mode: "0755"

- name: Admit the target to its own drives, and to no others
  ansible.builtin.template:
    src: drives.conf.j2
    dest: /etc/systemd/system/flashweave-targetd.service.d/drives.conf
    mode: "0644"

- name: Write targetd.toml
  ansible.builtin.copy:
    content: "{{ host.files['targetd.toml'] }}"
    dest: /etc/flashweave/targetd.toml
    mode: "0644"

- name: Start the target
  ansible.builtin.systemd:
    name: flashweave-targetd
    enabled: true
    state: started
    daemon_reload: true
