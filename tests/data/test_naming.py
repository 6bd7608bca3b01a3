import random

from asr_train.data.naming import distinct_names, numbered, repeat_numbers


def test_numbered_ids_are_distinct_and_a_first_use_keeps_its_id():
    draw = random.Random(0)
    for _ in range(200):
        ids = draw.choices(["a", "a#2", "a#3", "a#2#2", "b"], k=8)
        names = list(map(numbered, ids, repeat_numbers(ids, set(ids).__contains__)))
        assert len(set(names)) == len(ids)
        assert all(names[ids.index(key)] == key for key in ids)


def test_files_get_as_much_of_their_paths_as_tells_them_apart():
    paths = ["/x/ann/in/1.wav", "/x/bob/in/1.wav", "/x/2.wav", "/x/2.mp3", "/x/3.wav", "/x/../x/3.wav"]
    assert distinct_names(paths) == ["ann/in/1", "bob/in/1", "2.wav", "2.mp3", "3", "3"]
