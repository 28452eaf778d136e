"""The pages, templates and skill that ship with conjure."""
