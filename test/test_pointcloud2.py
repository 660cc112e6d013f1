from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from lidarseg_ros import LidarsegError
from lidarseg_ros.io.pointcloud2 import Field, append_fields, decode_cloud, view_records

CODES = {"u1": 2, "i2": 3, "u2": 4, "u4": 6, "f4": 7, "f8": 8}


def build_random_cloud(seed):
    """Return a cloud of random fields, padding, shape and endianness, and its values."""
    random = np.random.default_rng(seed)
    height, width, is_bigendian = (
        int(random.integers(1, 5)),
        int(random.integers(1, 30)),
        seed % 3 == 0,
    )
    dtypes = dict.fromkeys("xyz", random.choice(["f4", "f8"]))
    dtypes |= {
        random.choice(["intensity", "i"]): random.choice([*CODES]),
        "ring": "u2",
        "time": "f8",
    }
    dtypes |= {"label": "u1", "rgb": "f4"} if seed % 2 else {}
    fields, step = [], 0
    for name in random.permutation([*dtypes]):
        fields.append(Field(str(name), step, CODES[dtypes[name]]))
        step += np.dtype(dtypes[name]).itemsize + int(random.integers(4))
    row_step = width * step + int(random.integers(9))
    data = bytearray(random.bytes(height * row_step))
    values = {name: random.integers(1, 200, height * width) for name in dtypes}
    for field in fields:
        for index, value in enumerate(values[field.name]):
            raw = np.array(value, (">" if is_bigendian else "<") + dtypes[field.name]).tobytes()
            position = index // width * row_step + index % width * step + field.offset
            data[position : position + len(raw)] = raw
    shape = {"height": height, "width": width, "point_step": step, "row_step": row_step}
    return SimpleNamespace(
        **shape, fields=fields, is_bigendian=is_bigendian, data=bytes(data)
    ), values


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_round_trips_with_appended_fields(seed):
    cloud, values = build_random_cloud(seed)
    points, ring, times = decode_cloud(cloud)
    np.testing.assert_array_equal(times, values["time"])
    intensity = values.get("intensity", values.get("i"))
    np.testing.assert_array_equal(points.T, [values["x"], values["y"], values["z"], intensity])
    np.testing.assert_array_equal(ring, values["ring"])

    label = np.arange(len(points), dtype=np.uint32)
    columns = {
        "label": label,
        "probability": np.float32(label / 256),
        "rgb": (label + 7).view(np.float32),
        "moving": np.uint8(label % 2),
        "track_id": label * 1000,
    }
    cloud.fields, cloud.point_step, cloud.data = append_fields(cloud, columns)
    cloud.row_step = cloud.width * cloud.point_step
    assert len(cloud.data) == cloud.height * cloud.row_step
    expected = values | columns
    assert sorted(field.name for field in cloud.fields) == sorted({*expected, "rgb"})
    table = view_records(cloud).ravel()
    np.testing.assert_array_equal(table["rgb"].astype("f4").view("u4"), label + 7)
    for name in expected.keys() - {"rgb"}:
        np.testing.assert_array_equal(table[name], expected[name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": b"abc"}, "3 bytes"),
        ({"fields": [Field("x", 0, 7), Field("y", 4, 7)]}, "no field z"),
        ({"fields": []}, "no field x"),
        ({"fields": [Field("x", 0, 42)]}, "field 'x'"),
        ({"point_step": 2}, "overruns"),
        ({"width": 2**31}, "limit"),
    ],
)
def test_malformed_cloud_is_rejected(change, cause):
    with pytest.raises(LidarsegError, match=cause):
        decode_cloud(SimpleNamespace(**vars(build_random_cloud(1)[0]) | change))


@pytest.mark.parametrize("seed", range(8))
def test_row_step_of_the_whole_cloud_is_ignored(seed):
    cloud, values = build_random_cloud(seed)
    rows = np.frombuffer(cloud.data, np.uint8).reshape(cloud.height, -1)
    cloud.data = rows[:, : cloud.width * cloud.point_step].tobytes()
    cloud.row_step = len(cloud.data)
    np.testing.assert_array_equal(decode_cloud(cloud)[0][:, 0], values["x"])


def test_bool_field_is_read():
    cloud, values = build_random_cloud(1)
    cloud.fields = [f._replace(datatype=11) if f.name == "label" else f for f in cloud.fields]
    np.testing.assert_array_equal(view_records(cloud)["label"].ravel(), values["label"])


def test_a_real_message_with_unaligned_fields(data):
    from rosbags.typesys import Stores, get_typestore

    raw = (data / "recordings/pointcloud2.cdr").read_bytes()
    cloud = get_typestore(Stores.LATEST).deserialize_cdr(raw, "sensor_msgs/msg/PointCloud2")
    points, ring, times = decode_cloud(cloud)
    assert np.ptp(times) < 0.11
    np.testing.assert_array_equal(points, cloud.data.reshape(-1, 26)[:, :16].copy().view("<f4"))
    assert (ring.min(), ring.max()) == (0, 31)


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_headers_are_decoded_or_rejected(segmenter, seed):
    random, outcomes = np.random.default_rng(seed), Counter()
    edge_values = [0, 1, 2, 3, 7, 8, 9, 12, 255, 4096, 4097, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
    for trial in range(500):
        cloud = build_random_cloud(1000 * seed + trial)[0]
        for _ in range(random.integers(1, 4)):
            position, value = random.integers(len(cloud.fields)), int(random.choice(edge_values))
            name = random.choice(
                [*Field._fields, "height", "width", "point_step", "row_step", "data"]
            )
            if name == "data":
                cloud.data = random.bytes(len(cloud.data) + min(value, 9))[value % 3 :]
            elif name in Field._fields:
                value = ["", "x", "X", "rgb", "ring", "t"][value % 6] if name == "name" else value
                cloud.fields[position] = cloud.fields[position]._replace(**{str(name): value})
            else:
                setattr(cloud, name, value)
        try:
            points, ring, times = decode_cloud(cloud)
        except LidarsegError:
            outcomes["rejected"] += 1
            continue
        label = np.ones(len(points), np.uint32)
        if trial % 20 == 0:
            label = segmenter(points, np.eye(4), None, ring, times).label
        _, step, data = append_fields(cloud, {"label": label})
        assert len(data) == step * cloud.height * cloud.width
        outcomes["decoded"] += 1
    assert min(outcomes["rejected"], outcomes["decoded"]) > 50
