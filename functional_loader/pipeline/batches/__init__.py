"""The node that cuts samples into steps, and collates this host's rows."""
