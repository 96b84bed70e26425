"""Operations on boxes, features and scores that several stages use."""
