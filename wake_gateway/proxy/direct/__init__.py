"""The default adapter for routes: HTTP/1.1 on llhttp, straight on the sockets of mitmdump's loop."""
