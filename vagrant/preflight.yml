---
# Changes nothing. The other playbooks start with it, and so stop before their first change if the
# inventory is wrong. It leaves them two facts: `plan` for the cluster, and `host`.
- name: Check the inventory
  hosts: all
  any_errors_fatal: true
  gather_facts: false
  run_once: true # noqa: run-once[play]
  tasks:
    - name: Read the inventory
      ansible.builtin.set_fact:
        inventory: "{{ hostvars | flashweave_inventory(groups) }}"

    - name: Stop if the inventory is wrong
      ansible.builtin.fail:
        msg: "{{ inventory.problems }}"
      when: inventory.problems | length > 0

- name: Check the hosts
  hosts: flashweave_fsd:flashweave_targets:flashweave_clients:flashweave_monitoring
  any_errors_fatal: true
  gather_facts: false
  become: true
  tasks:
    - name: Look at each host and its drives
      flashweave_probe:
        host: "{{ inventory.hosts[inventory_hostname] }}"
        cluster: "{{ inventory.cluster }}"
      register: preflight_probe

    - name: Work out what each host should have
      ansible.builtin.set_fact:
        plan: "{{ inventory | flashweave_plan(hostvars, playbook_dir) }}"
      run_once: true # noqa: run-once[task]

    - name: Stop if the hosts do not fit the inventory
      ansible.builtin.fail:
        msg: "{{ plan.problems }}"
      when: plan.problems | length > 0
      run_once: true # noqa: run-once[task]

    - name: Take this host's part
      ansible.builtin.set_fact:
        host: "{{ plan.hosts[inventory_hostname] }}"

    - name: Stop if there is no cluster to add to
      ansible.builtin.fail:
        msg: There is no cluster yet. Run site.yml.
      when: adding | default(false) and not plan.is_founded
      run_once: true # noqa: run-once[task]

    - name: Stop if there is nothing to upgrade
      ansible.builtin.fail:
        msg: This host has not been set up. Run site.yml or add-node.yml, or leave it out with --limit.
      when: upgrading | default(false) and not host.is_set_up

    - name: Have Flashweave judge the files, on one host
      run_once: true # noqa: run-once[task]
      check_mode: false
      vars:
        unpack: "{{ not host.installed or upgrading | default(false) }}"
      block:
        - name: Make a temporary file for the package
          ansible.builtin.tempfile:
            suffix: .deb
          register: preflight_deb
          changed_when: false
          when: unpack | bool

        - name: Copy the package there
          ansible.builtin.copy:
            src: "{{ plan.package }}"
            dest: "{{ preflight_deb.path }}"
            mode: "0600"
          changed_when: false
          diff: false
          when: unpack | bool

        - name: Check the configuration files and the policy
          flashweave_validate:
            hosts: "{{ plan.hosts }}"
            policy: "{{ plan.policy }}"
            package: "{{ preflight_deb.path | default(omit) }}"
