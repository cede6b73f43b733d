"""The page, in real browsers. With PYTEST_SCREENSHOTS=FOLDER, pictures of each view are left there."""
