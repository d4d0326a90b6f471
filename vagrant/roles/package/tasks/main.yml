---
- name: Install the package
  when: not host.installed or (upgrading | default(false) and host.installed != plan.version)
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ plan.package }}"
        dest: /var/cache/apt/flashweave.deb
        mode: "0644"
      diff: false

    - name: Install it, which restarts nothing
      ansible.builtin.apt:
        deb: /var/cache/apt/flashweave.deb
        update_cache: true
        install_recommends: false
        allow_downgrade: true
      when: not ansible_check_mode

- name: Say that the version is left as it is
  ansible.builtin.debug:
    msg: "This host keeps {{ host.installed }}. Run upgrade.yml for {{ plan.version }}."
  when: host.installed not in ['', plan.version] and not upgrading | default(false)

- name: Install the RDMA libraries
  ansible.builtin.apt:
    name: [ibverbs-providers, librdmacm1]
    cache_valid_time: 3600
  when: host.needs_rdma
