---
# The preflight has made sure that no host has another node.key than the one that is handed out.
- name: Get the keys, which the control host lacks
  when: not plan.has_keys and inventory_hostname == plan.keeper
  block:
    - name: Make the keys, unless this node has them
      ansible.builtin.command:
        cmd: flashweave key init --dir /etc/flashweave
        creates: /etc/flashweave/admin.key

    # node.key comes last, since the next run takes it to mean that all are there.
    - name: Fetch them
      ansible.builtin.import_tasks: fetch-keys.yml
      vars:
        node_keys: "{{ preflight_probe.tenant_keys + ['admin.key', 'node.key'] }}"

- name: Hand out the nodes' key and the administrator's
  ansible.builtin.copy:
    src: "{{ plan.secrets_dir }}/{{ item.name }}"
    dest: /etc/flashweave/{{ item.name }}
    owner: root
    group: "{{ item.group }}"
    mode: "{{ item.mode }}"
  loop:
    - {name: node.key, group: flashweave, mode: "0640"}
    - {name: admin.key, group: root, mode: "0600"}
  loop_control:
    label: "{{ item.name }}"
  diff: false

- name: Write the administrator's cluster file
  ansible.builtin.copy:
    content: "{{ host.files['cluster.toml'] }}"
    dest: /etc/flashweave/cluster.toml
    mode: "0644"

- name: Set how the daemons log
  ansible.builtin.template:
    src: default.j2
    dest: /etc/default/flashweave
    mode: "0644"
