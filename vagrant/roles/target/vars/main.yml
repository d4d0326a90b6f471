---
target_files: "{{ host.drives | map(attribute='path') | select | reject('match', '/dev/') | list }}"
