"""`--replicas N`: whole servers that Ray Serve places and replaces, behind one ingress that routes by adapter."""
