"""The former home of these names."""

from .subscribed_segment import AckableDelivery, by_delivery, delivery_of

__all__ = ["AckableDelivery", "by_delivery", "delivery_of"]
