---
- name: Restart Prometheus
  ansible.builtin.systemd:
    name: prometheus
    state: restarted
  when: not host.foreign_prometheus

- name: Restart Grafana
  ansible.builtin.systemd:
    name: grafana-server
    state: restarted
