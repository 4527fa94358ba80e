"""`autotune`: records each call with its real arrays, and times other schedules for it."""
