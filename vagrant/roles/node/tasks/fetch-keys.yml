---
- name: Make the private folder on the control host
  ansible.builtin.file:
    path: "{{ plan.secrets_dir }}"
    state: directory
    mode: "0700"
  delegate_to: localhost
  become: false
  vars: &local
    ansible_become: false
    ansible_python_interpreter: "{{ ansible_playbook_python }}"

- name: Fetch the keys
  ansible.builtin.fetch:
    src: /etc/flashweave/{{ item }}
    dest: "{{ plan.secrets_dir }}/"
    flat: true
  loop: "{{ node_keys }}"
  no_log: true

- name: Keep them private
  ansible.builtin.file:
    path: "{{ plan.secrets_dir }}/{{ item }}"
    mode: "0600"
  loop: "{{ node_keys }}"
  delegate_to: localhost
  become: false
  vars: *local
