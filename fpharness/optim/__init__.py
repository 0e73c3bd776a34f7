"""Update rules and schedules. Needs nothing but torch."""
