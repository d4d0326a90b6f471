---
- name: Hand out the keys of this host's mounts
  ansible.builtin.copy:
    src: "{{ plan.secrets_dir }}/{{ item }}"
    dest: /etc/flashweave/{{ item }}
    mode: "0600"
  loop: "{{ host.mount_keys }}"
  diff: false
  when: not ansible_check_mode or (plan.secrets_dir ~ '/' ~ item) is file

- name: Take back the keys that it no longer needs
  ansible.builtin.file:
    path: /etc/flashweave/{{ item }}
    state: absent
  loop: "{{ host.stale_keys }}"

- name: Write their cluster files
  ansible.builtin.copy:
    content: "{{ item.value }}"
    dest: /etc/flashweave/{{ item.key }}
    mode: "0644"
  loop: "{{ host.cluster_files | dict2items }}"
  loop_control:
    label: "{{ item.key }}"

- name: List the mounts in fstab
  ansible.builtin.blockinfile:
    path: /etc/fstab
    marker: "# {mark} Flashweave's mounts, which Ansible writes"
    block: |-
      {% for line in host.fstab %}
      {{ line }}
      {% endfor %}

# Through systemd, or their processes would belong to this SSH session.
- name: Mount them
  ansible.builtin.systemd:
    name: "{{ item }}"
    state: started
    daemon_reload: true
  loop: "{{ host.units_to_mount }}"
  when: not ansible_check_mode

- name: Say what would be mounted
  ansible.builtin.debug:
    var: host.units_to_mount
  changed_when: true
  when: ansible_check_mode and host.units_to_mount | length > 0
