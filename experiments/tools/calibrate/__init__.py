"""`calibrate`: how often each verdict errs on models whose truth is known."""
