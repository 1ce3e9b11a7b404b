"""What CosNotification adds to a channel: QoS, filters, and the admins and proxies that carry them."""
