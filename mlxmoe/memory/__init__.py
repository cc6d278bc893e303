"""The one owner of a model's memory budget: the plan, trades and loans, other models' shares, pressure and wiring."""
