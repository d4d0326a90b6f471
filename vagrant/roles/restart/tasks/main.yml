---
# Each unit records what it starts with. So a restart stays due until it has happened, however many
# runs are cut off, and no handler has to remember it.
- name: Compare each daemon's program and files with those that it started with
  ansible.builtin.command:
    argv: [sha256sum, --check, --quiet, "/run/{{ item }}/started-with"]
  loop: "{{ host.daemons }}"
  register: restart_records
  check_mode: false
  changed_when: restart_records.rc != 0
  failed_when: false

- name: Restart
  when: restart_records is changed and not ansible_check_mode
  block:
    - name: Wait for health before
      ansible.builtin.import_tasks: health.yml

    - name: Restart the daemons
      ansible.builtin.systemd:
        name: "{{ item }}"
        state: restarted
      loop: "{{ restart_records.results | select('changed') | map(attribute='item') | list }}"

    - name: Wait for health after
      ansible.builtin.import_tasks: health.yml
