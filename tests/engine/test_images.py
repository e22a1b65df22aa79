def test_eight_bit_values_in_a_32_bit_image_are_not_taken_for_black():
    with pytest.raises(InvalidArgumentError, match="whose range is unknown"):
        open_image(Image.new("L", (4, 4), 128).convert("I"))
