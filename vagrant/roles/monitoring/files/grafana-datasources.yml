---
apiVersion: 1
datasources:
  - name: Flashweave
    type: prometheus
    access: proxy
    url: http://localhost:9090
