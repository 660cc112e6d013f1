import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarseg_ros import LidarsegError
from lidarseg_ros.io.cloud_writer import write_cloud
from lidarseg_ros.io.kitti import read_frames
from lidarseg_ros.io.recordings import open_recording
from lidarseg_ros.io.scans import read_scan, read_scan_file

POINTS = np.random.default_rng(0).normal(0, 9, (40, 4)).astype(np.float32)
ROWS = "".join(" ".join(f"{value:.9g}" for value in point) + "\n" for point in POINTS)
PCD = (
    "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\n"
    "WIDTH 40\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 40\nDATA {}\n"
)
PLY = (
    "ply\nformat {} 1.0\nelement vertex 40\nproperty float x\nproperty float y\n"
    "property float z\nproperty float scalar_Intensity\nend_header\n"
)
FILES = {
    "text.pcd": (PCD.format("ascii") + ROWS).encode(),
    "edited.pcd": (PCD.format("ascii") + ROWS).replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "binary.pcd": PCD.format("binary").encode() + POINTS.tobytes(),
    "CAPITAL.PCD": PCD.format("binary").encode() + POINTS.tobytes() + bytes(99),
    "text.ply": (PLY.format("ascii") + ROWS).encode(),
    "windows.ply": (PLY.format("ascii") + ROWS).replace("\n", "\r\n").encode(),
    "edited.ply": (PLY.format("ascii") + ROWS).replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "little.ply": PLY.format("binary_little_endian").encode() + POINTS.tobytes(),
    "big.ply": PLY.format("binary_big_endian").encode() + POINTS.astype(">f4").tobytes(),
    "kitti.bin": POINTS.tobytes(),
    "nuscenes.pcd.bin": np.c_[POINTS, np.arange(40) % 32].astype("<f4").tobytes(),
    "renamed.bin": np.c_[POINTS, np.arange(40) % 32].astype("<f4").tobytes(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_read(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    (frame,) = read_frames(tmp_path)
    np.testing.assert_array_equal(frame.read().points, POINTS)


def test_compressed_pcd_is_read_with_rings(tmp_path):
    from pypcd4 import Encoding, PointCloud

    columns = [*POINTS.T, np.arange(40, dtype="u2")]
    names, types = ["x", "y", "z", "intensity", "ring"], [c.dtype.type for c in columns]
    PointCloud.from_points(columns, names, types).save(
        tmp_path / "a.pcd", Encoding.BINARY_COMPRESSED
    )
    points, ring, *_ = read_scan_file(tmp_path / "a.pcd")
    np.testing.assert_array_equal(np.c_[points, ring], np.c_[POINTS, np.arange(40)])


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(".bin")])
def test_error_names_a_truncated_file(tmp_path, name):
    for size in np.random.default_rng(0).integers(0, len(FILES[name]) - 120, 20):
        (tmp_path / name).write_bytes(FILES[name][:size])
        with pytest.raises(LidarsegError, match=name):
            read_scan(tmp_path / name)


@pytest.mark.parametrize("name", ["binary.pcd", "text.ply"])
def test_too_many_points_are_refused_by_the_header(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].replace(b" 40\n", b" 4000000000\n"))
    with pytest.raises(LidarsegError, match="over the limit"):
        read_frames(tmp_path)


def test_scans_are_ordered_by_the_numbers_in_their_names(tmp_path):
    names = ["scan_9.25.pcd", "scan_9.5.pcd", "scan_10.pcd"]
    for name in names:
        (tmp_path / name).write_bytes(FILES["binary.pcd"])
    assert [frame.path.name for frame in read_frames(tmp_path)] == names
    (tmp_path / "scan_10.ply").write_bytes(FILES["big.ply"])
    with pytest.raises(LidarsegError, match="mixes"):
        read_frames(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("VERSION 0.7", "VERSION .5"),
        ("VERSION 0.7\nFIELDS", "VERSION .6\nCOLUMNS"),
        ("COUNT 1 1 1 1\n", ""),
        ("POINTS 40\n", ""),
        ("WIDTH 40\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\n", ""),
        (
            "ity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1",
            "ity _\nSIZE 4 4 4 4 1\nTYPE F F F F U\nCOUNT 1 1 1 1 0",
        ),
        ("# .PCD v0.7", "# Straße"),
    ],
)
@pytest.mark.parametrize("name", ["text.pcd", "binary.pcd"])
def test_old_and_incomplete_pcd_headers_are_read(tmp_path, name, old, new):
    assert old.encode() in FILES[name]
    (tmp_path / name).write_bytes(FILES[name].replace(old.encode(), new.encode()))
    np.testing.assert_array_equal(read_scan(tmp_path / name), POINTS)


def test_pcd_with_boolean_padding_and_array_fields(tmp_path):
    table = np.zeros(40, "3<f4, ?, 3u1, <f4, 2<f4")
    table["f0"], table["f3"] = POINTS[:, :3], POINTS[:, 3]
    header = "FIELDS x y z valid _ intensity uv\nSIZE 4 4 4 1 1 4 4\nTYPE F F F B U F F\n"
    header += "COUNT 1 1 1 1 3 1 2\nPOINTS 40\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + table.tobytes())
    np.testing.assert_array_equal(read_scan(tmp_path / "a.pcd"), POINTS)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"scalar_Intensity", b"intensities"),
        (b"element", "comment Größe 東京\nelement".encode()),
        (b"element", b"comment Gr\xf6\xdfe\nobj_info x\nelement"),
        (b"end_header", b"element face 0\nend_header"),
        (b"float", b"float32"),
    ],
)
@pytest.mark.parametrize("name", ["text.ply", "little.ply"])
def test_ply_header_variants_are_read(tmp_path, name, old, new):
    (tmp_path / name).write_bytes(FILES[name].replace(old, new))
    np.testing.assert_array_equal(read_scan(tmp_path / name), POINTS)


@pytest.mark.parametrize("is_moved", [True, False])
def test_viewpoint_is_read_unless_the_points_are_around_the_origin(tmp_path, is_moved):
    header = PCD.format("binary").replace("0 0 0 1 0 0 0", "80 40 2 0 0 0 1")
    points = POINTS + np.float32([80, 40, 2, 0]) * is_moved
    (tmp_path / "a.pcd").write_bytes(header.encode() + points.tobytes())
    viewpoint = read_scan_file(tmp_path / "a.pcd").viewpoint
    if is_moved:
        expected = [[-1, 0, 0, 80], [0, -1, 0, 40], [0, 0, 1, 2], [0, 0, 0, 1]]
        np.testing.assert_allclose(viewpoint, expected, atol=1e-9)
    else:
        assert viewpoint is None


@pytest.mark.parametrize("name", ["a.pcd", "a.ply", "a.xyz", "a.npy"])
def test_utm_coordinates_keep_their_precision(tmp_path, name):
    points = POINTS.astype(np.float64) + np.array([450_000, 5_400_000, 100, 0])
    if name == "a.npy":
        np.save(tmp_path / name, points)
    else:
        header = {"a.pcd": PCD, "a.ply": PLY}.get(name, "").format("ascii").strip()
        np.savetxt(tmp_path / name, points, header=header, comments="")
    np.testing.assert_allclose(read_scan(tmp_path / name), points, rtol=0, atol=1e-5)


BIN_LAYOUTS = {
    "x,y,z": lambda points: points[:, :3],
    "x,y,z,intensity,time": lambda points: np.c_[points, np.linspace(0, 0.1, len(points))],
    "x,y,z,intensity,_,time": lambda points: np.c_[points, np.indices((2, len(points)))[1].T / 7],
    "x y z _ intensity _ _ _": lambda points: np.insert(points, [3, 4, 4, 4], [1, 0, 0, 0], axis=1),
    "float64:x,y,z,intensity": lambda points: points,
    "float64:x,y,z": lambda points: points[:, :3],
}


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("columns", BIN_LAYOUTS)
def test_other_bin_layouts_are_refused_until_stated(tmp_path, simulated, columns, is_shuffled):
    points = simulated[0].points[::8][:12_000]  # every layout's size is then a multiple of 16
    points = np.random.default_rng(0).permutation(points) if is_shuffled else points
    values = BIN_LAYOUTS[columns](points).astype("<f8" if "64" in columns else "<f4")
    values.tofile(path := tmp_path / "a.bin")
    description = "float64 values" if "64" in columns else f"{values.shape[1]} float32 values"
    with pytest.raises(LidarsegError, match=f"a.bin: appears to have {description}.*--columns"):
        read_scan(path)
    (scan,) = open_recording(path, columns=columns)
    np.testing.assert_array_equal(scan.points, points * [1, 1, 1, "intensity" in columns])


def test_four_floats_named_as_nuscenes_are_refused(tmp_path, simulated):
    simulated[0].points[:20_000].tofile(tmp_path / "a.pcd.bin")
    with pytest.raises(LidarsegError, match=r"4 float32 values.*--columns"):
        read_scan(tmp_path / "a.pcd.bin")


@pytest.mark.parametrize("seed", range(30))
def test_valid_bin_scans_are_never_refused(tmp_path, simulated, seed):
    random = np.random.default_rng(seed)
    points = simulated[0].points[:: random.choice([1, 3, 50, 2000])].copy()
    points[:, :3] = Rotation.from_rotvec(random.normal(size=3) * (seed % 2)).apply(points[:, :3])
    points[:, 3] *= random.choice([0, 1, 255, 65535])
    filler = random.choice([0, np.nan, np.inf])
    points[1 :: random.choice([2, 3, 5, 10**6])] = filler  # as dual returns and dead beams do
    points.tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.bin"), points)


@pytest.mark.parametrize("columns", ["x,y", "x,y,z,z", "int8:x,y,z"])
def test_invalid_columns_option_is_refused(tmp_path, columns):
    with pytest.raises(LidarsegError, match=f"--columns {columns}"):
        open_recording(tmp_path, columns=columns)


@pytest.mark.parametrize(
    "array",
    [
        POINTS,
        np.asfortranarray(POINTS.astype(">f8")),
        POINTS.reshape(4, 10, 4),
        POINTS.view([(name, "<f4") for name in ("x", "y", "z", "intensity")]),
    ],
)
def test_npy_arrays_are_read(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.npy"), POINTS)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.array([print]), "objects"), (np.zeros((9, 6)), "--columns"), (np.zeros(9), "shape")],
)
def test_pickled_and_ambiguous_npy_arrays_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(LidarsegError, match=cause):
        read_scan(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        "\ufeff" + ROWS.replace(" ", ",").replace("\n", ",\r\n"),
        "Scan 7 of the yard\n\nX [m];Y [m];Z [m];Intensity\n"
        + ROWS.replace(" ", ";").replace(".", ","),
        "//X Y Z Intensity\nm m m -\n" + ROWS.replace(" ", "\t").replace(".", ","),
        "intensity, x, y, z\n"
        + "\n".join(", ".join(map(repr, p.tolist())) for p in np.roll(POINTS, 1, 1)),
    ],
    ids=["plain", "csv", "spreadsheet", "tabs", "reordered"],
)
def test_xyz_files_are_read(tmp_path, text):
    (tmp_path / "a.xyz").write_text(text, "utf-8")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.xyz"), POINTS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 x3\n4 5 6\n", "row 1 is '1 2 x3'"),
        ("1 2 3\n4 5\n", "row 2"),
        (",2,3,4\n1,2,3,4\n1,2,3,4\n", "row 1"),
        ("#DIV/0!,2,3,4\n1,2,3,4\n1,2,3,4\n", "row 1"),
        ("x,y,z,i\n1,,3,4\n", "4 names"),
        ("Point:0,Point:1,Point:2,i\n1,,3,4\n", "4 names"),
        ("1,5,2,5,3,5", "6 columns"),
    ],
)
def test_malformed_xyz_row_is_named(tmp_path, text, cause):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(LidarsegError, match=cause):
        read_scan(tmp_path / "a.xyz")


@pytest.mark.parametrize("offset", [99, 103, 246])
def test_las_header_counts_are_compared_with_the_file_size(tmp_path, offset):
    write_cloud(path := tmp_path / "a.las", dict.fromkeys("xyz", np.ones(3)))
    data = bytearray(path.read_bytes())
    data[offset] = 0x7F
    path.write_bytes(data)
    with pytest.raises(LidarsegError, match="describes more than it holds"):
        read_scan(path)


@pytest.mark.parametrize("name", [*FILES, "a.las", "a.laz", "a.npy", "a.xyz"])
def test_corrupted_files_give_points_or_one_line(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(0)
    if name.startswith("a.la"):
        write_cloud(path, dict(zip("xyz", POINTS.T, strict=False)))
    elif name == "a.npy":
        np.save(path, POINTS)
    else:
        path.write_bytes(FILES.get(name, ROWS.encode()))
    original = np.fromfile(path, np.uint8)
    for _ in range(40):
        data = original.copy()
        data[random.integers(500, size=2)] = random.integers(256, size=2)
        data.tofile(path)
        try:
            assert read_scan(path).shape[1:] == (4,)
        except LidarsegError as error:
            assert name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("names", "stamps"),
    [
        (["8.950000000", "9.50000000", "9.150000000"], [8.95, 9.05, 9.15]),
        (["8.950000001", "9.50000001", "9.150000001"], [8.95, 9.05, 9.15]),
        (["9.100000001", "9.20000001", "9.300000001"], [9.1, 9.2, 9.3]),
        (["1700000000000000000", "1700000000200000000"], [1.7e9, 1.7e9 + 0.2]),
        (["1700000000000000", "1700000000050000"], [1.7e9, 1.7e9 + 0.05]),
        (["1", "2", "10"], [0, 0.1, 0.2]),
    ],
)
def test_file_names_give_order_and_stamps(tmp_path, names, stamps):
    for name in names:
        (tmp_path / f"{name}.pcd").write_bytes(FILES["binary.pcd"])
    np.save(tmp_path / "calibration.npy", np.eye(4))
    frames = read_frames(tmp_path)
    assert [frame.path.stem for frame in frames] == names
    np.testing.assert_allclose([frame.stamp for frame in frames], stamps, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "header",
    [
        '"Point:0","Point:1","Point:2","Reflectivity","Channel","Raw Timestamp"',
        "Points:0,Points:1,Points:2,intensity,ring,azimuth",
        "X,Y,Z,intensity,ring,Points:0",
    ],
)
def test_csv_files_of_viewers_are_read(tmp_path, header):
    ring = np.arange(len(POINTS)) % 16
    values = np.column_stack([POINTS, ring, 1000 + ring])
    np.savetxt(tmp_path / "a (Frame 0001).csv", values, delimiter=",", header=header, comments="")
    (scan,) = open_recording(tmp_path)
    np.testing.assert_array_equal(scan.points, POINTS)
    np.testing.assert_array_equal(scan.ring, ring)


@pytest.mark.parametrize("name", ["text.pcd", "a.xyz"])
def test_csv_beside_other_scans_is_no_scan(tmp_path, name):
    (tmp_path / name).write_bytes(FILES.get(name, ROWS.encode()))
    (tmp_path / "boxes.csv").write_text("x,y,z\n1,2,3\n")
    assert open_recording(tmp_path).files == [tmp_path / name]
