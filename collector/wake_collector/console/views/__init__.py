"""The endpoints of the views in which people approve calls, review rules, see spend and read conversations."""
