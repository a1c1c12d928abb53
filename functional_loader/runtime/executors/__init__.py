"""Where jobs run: on threads, in processes or on Ray. `base` holds what they share."""
