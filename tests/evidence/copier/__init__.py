"""The copier scenario: workers copy one topic to another in transactions."""
