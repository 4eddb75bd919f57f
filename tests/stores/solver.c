#include <mpi.h>
#include <stdio.h>

int from_data(void);

int main(int argument_count, char **arguments)
{
    int rank, one = 1, rank_count;
    MPI_Init(&argument_count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &rank_count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks, library %d\n", rank_count, from_data());
    return MPI_Finalize();
}
