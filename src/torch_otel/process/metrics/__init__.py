"""Running totals over every call and step, and the meters that export them."""
