"""The only side effects: applying a Plan, and the Context that results."""
