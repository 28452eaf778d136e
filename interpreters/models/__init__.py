"""The `api` engine's wire side: endpoints, wire formats, prices and the two keyless providers."""
