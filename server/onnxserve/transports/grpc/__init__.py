"""gRPC: the grpcio engine, and the standard health and reflection services."""
