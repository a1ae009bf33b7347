"""The images have what everyday tasks need."""

import tomllib

import pytest
from support import ROOT

TASKS = tomllib.loads((ROOT / "tests/tasks.toml").read_text())["task"]
FULL_IMAGE_TASKS = {
    "python": (
        """
import cv2, geopandas, polars, shapely, skimage.filters, xarray, numpy
points = geopandas.GeoSeries([shapely.Point(0, 0), shapely.Point(1, 0)], crs=4326).to_crs(3857)
points.to_file("a.gpkg")
print(round(points[1].x), polars.Series([1, 2]).sum(), int(xarray.DataArray([1, 2]).sum()))
picture = numpy.eye(4, dtype='uint8') * 200
print(cv2.resize(picture, (2, 2)).shape, skimage.filters.sobel(picture).shape)
""",
        "111319 3 3\n(2, 2) (4, 4)\n",
    ),
    "r": ("Rcpp::cppFunction('int twice(int n) { return 2 * n; }'); cat(twice(21))", "42"),
    "bash": (
        """
set -e
echo 'int main() { return __builtin_puts("C") < 0; }' | gcc -x c - -o c; ./c
printf '#include <iostream>\\nint main() { std::cout << "C++\\\\n"; }' | g++ -x c++ - -o cxx; ./cxx
echo 'print "(a)", "Fortran"; end' > f.f90; gfortran f.f90 -o f; ./f
node -p '6 * 7'
echo 'digraph { a -> b }' | dot -Tpng | file -b - | cut -c1-3
ffmpeg -v error -f lavfi -i testsrc=d=1:r=5 a.mp4; ffprobe -v error -show_entries stream=nb_frames -of csv=p=0 a.mp4
""",
        "C\nC++\nFortran\n42\nPNG\n5\n",
    ),
}


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task["name"])
def test_an_everyday_task_works_at_the_first_try(box, task):
    result = box.run(task["code"], language=task.get("language"))
    assert (result.status, result.stdout) == ("ok", task["stdout"]), result.output
    assert set(task.get("files", ())) <= {attachment.name for attachment in result.attachments}
    assert len(result.images) == task.get("images", len(result.images))


def test_the_full_image_has_maps_video_and_compilers(box, language, request):
    if not request.config.getoption("--full-image"):
        pytest.skip("needs --full-image, which .ci/run passes")
    code, stdout = FULL_IMAGE_TASKS[language]
    result = box.run(code, language=language, image="full")
    assert (result.status, result.stdout, result.stderr) == ("ok", stdout, "")
