"""Wire formats: each is a pure codec plus thin routes over the service."""
