"""The adapter on mitmproxy's own flows and hooks: for the forward proxy, and for routes beside other addons."""
