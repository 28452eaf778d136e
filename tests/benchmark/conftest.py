from tests.config.place import place

__all__ = ["place"]
