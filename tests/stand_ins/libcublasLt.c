// Products that take the time of an H100's, scaled by STAND_IN_SPEED, on the stand-in driver's clock. It has no fp8.
#include <stdlib.h>

extern double stand_in_clock_ms;
double stand_in(const char* name, double otherwise);

typedef struct { long type, rows, columns; } Layout;

int cublasLtCreate() { return stand_in("CUBLAS_STATUS", 0); }
int cublasLtDestroy() { return 0; }
int cublasLtMatmulDescCreate(long* product, int compute) { return *product = compute, 0; }
int cublasLtMatmulDescSetAttribute() { return 0; }
int cublasLtMatmulDescDestroy() { return 0; }
int cublasLtMatrixLayoutDestroy() { return 0; }
int cublasLtMatrixLayoutCreate(Layout** made, int type, long rows, long columns) {
  *made = malloc(sizeof(Layout));
  return **made = (Layout){type, rows, columns}, 0;
}

int cublasLtMatmul(void* handle, long compute, void* alpha, void* a, Layout* at, void* b, Layout* bt, void* beta,
                   void* c, Layout* ct, void* d, Layout* dt) {
  if (at->rows != bt->rows || dt->rows != at->columns || dt->columns != bt->columns) return 14;
  if (at->type == 28 || at->type == 29) return 15;
  double tflops = compute == 70 ? 60 : compute == 72 ? 1500 : compute == 77 ? 395 : at->type == 0 ? 50 : 790;
  return stand_in_clock_ms += 2.0 * at->rows * dt->rows * dt->columns / tflops / stand_in("SPEED", 1) / 1e9, 0;
}

long cublasLtGetVersion() { return 130100; }
