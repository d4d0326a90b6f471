---
apiVersion: 1
providers:
  - name: Flashweave
    type: file
    options:
      path: /usr/share/flashweave
