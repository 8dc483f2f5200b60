"""The pages for people, in the style and with the charts of `report`."""
