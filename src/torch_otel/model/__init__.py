"""Plain data that every layer shares. It imports no other part of the package."""
